import pytest
from transformers import CONFIG_MAPPING

import spcore
from spcore.testing import example_model


@pytest.mark.skipif("qwen4_moe" in CONFIG_MAPPING, reason="this transformers has the later form")
def test_the_early_form_is_refused():
    with pytest.raises(spcore.UnsupportedModelError, match="Upgrade to transformers"):
        spcore.parallelize(example_model("qwen4_exp_text"))
