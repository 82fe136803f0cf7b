"""What `run.py` runs. A part is the arguments of one Python process, and is meant to take under 8 minutes."""

from typing import NamedTuple


class Part(NamedTuple):
    arguments: tuple[str, ...]
    is_benchmark: bool = False


def tests(*arguments):
    # Spawned ranks import a test's module by its name, which takes the "prepend" mode.
    options = ("-v", "-rfEs", "--tb=short", "--import-mode=prepend", "-p", "no:cacheprovider")
    return Part(("-m", "pytest", *options, *arguments))


def benchmarks(*commands):
    return Part(("tests/device/benchmark.py", *commands), is_benchmark=True)


def all_parts(device, *, small):
    """By name. None stands for a part that does not apply."""
    is_real = device != "simulated"
    compare = f"compare --device {device} --rounds 1"
    plugin_tests = tests("-p", "hardware_only", "--continue-on-collection-errors", f"plugins/spcore-{device}/tests")
    checks = {
        "kernels": tests("tests/device/check_kernels.py"),
        "plugin": plugin_tests if is_real else None,
        "decoders": tests("tests/device/check_families.py", "-k", "test_decoder"),
        "vision": tests("tests/device/check_families.py", "-k", "test_vision or test_audio or test_learned_bias"),
        "generation": tests("tests/device/check_families.py", "-k", "test_generation"),
        "stacks": tests("tests/device/check_stacks.py"),
    }
    if small or not is_real:  # at their full size, benchmarks would take days on the simulated device
        share = f"attention_share --device {device} --length 96 --documents 3 --ranks 2 --steps 1 --strategies auto"
        return checks | {
            "training": benchmarks(f"{compare} --tiny --cases 1b-packed"),
            "64k": None,
            "512k": None,
            "attention": benchmarks(share),
            "host": None,
        }
    return checks | {
        "training": benchmarks(f"{compare} --steps 3 --cases 1b-dense 1b-packed"),
        "64k": benchmarks(f"{compare} --cases 1b-64k"),
        "512k": benchmarks(f"{compare} --cases 1b-512k"),
        "attention": benchmarks(f"attention_share --device {device}"),
        "host": benchmarks("attention_model", "host_time"),
    }
