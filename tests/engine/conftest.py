import pytest
from support import SMOL

from qspec_llm import LLM


@pytest.fixture(scope="session")
def smol(cache):
    """Opens the real model with the given options."""
    return lambda **options: LLM(SMOL, **options)
