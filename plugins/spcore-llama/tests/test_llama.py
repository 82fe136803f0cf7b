import pytest
import spcore_llama

from spcore.testing import check_family


@pytest.mark.parametrize("model_type", spcore_llama.examples)
def test_family(model_type):
    check_family(model_type, ranks=2)
