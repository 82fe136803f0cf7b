import logging
import subprocess
import sys

import structlog

import spcore
from spcore.log import get_logger
from spcore.testing import example_batch, example_model, run_ranks


def test_an_event_is_a_standard_record_with_its_fields(caplog):
    with caplog.at_level(logging.INFO, "spcore"):
        get_logger("spcore.test").info("ran", name="two words", module=3)
        get_logger("spcore.test").debug("hidden")
    (record,) = caplog.records
    assert record.getMessage() == 'event=ran name="two words" module=3'
    assert record.fields == {"event": "ran", "name": "two words", "module": 3}
    assert (record.name, record.pathname) == ("spcore.test", __file__)


def test_by_default_only_warnings_show_and_nothing_is_configured():
    script = """
import logging, structlog
from spcore.host.registry import get_registry, log
get_registry()
log.info("quiet")
log.warning("loud")
loggers = [logging.getLogger(name) for name in (None, "spcore", "spcore.registry")]
assert not structlog.is_configured() and not any(logger.handlers for logger in loggers)
assert [logger.level for logger in loggers] == [logging.WARNING, logging.NOTSET, logging.NOTSET]
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "event=loud\n")


def test_the_applications_structlog_settings_are_neither_used_nor_changed(caplog):
    processors = [lambda *_: 1 / 0]
    structlog.configure(processors=processors)
    try:
        get_logger("spcore.test").warning("ran")
        assert structlog.get_config()["processors"] is processors and caplog.messages == ["event=ran"]
    finally:
        structlog.reset_defaults()


def test_each_rank_logs_its_tower_plugin_strategy_and_kernel(caplog):
    model = example_model("llama")

    def rank():
        with caplog.at_level(logging.DEBUG, "spcore"):
            spcore.parallelize(model, strategy="ring")(**example_batch(model))
        return {record.fields["event"]: record.fields for record in caplog.records if record.name.startswith("spcore")}

    for number, events in enumerate(run_ranks(rank, 2)):
        expected = {"rank": number, "tower": "model", "plugin": "spcore-llama", "strategy": "ring"}
        assert events["parallelized"].items() >= expected.items()
        assert events["planned"].items() >= {**expected, "kernel": "portable"}.items()
