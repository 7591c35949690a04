from contextlib import ExitStack
from functools import cache

import pytest

from tests.episodes.chat import open_stage, real_template, save_tokenizer


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    """chat_model(name) is a folder with that real chat template, a tokenizer and no weights."""
    return cache(lambda name: save_tokenizer(tmp_path_factory.mktemp(name), real_template(name)))


@pytest.fixture(scope="module")
def stage(job, chat_model):
    """stage(environment, *overrides) is shared by a module's tests, since it starts a process."""
    with ExitStack() as stack:

        @cache
        def make(environment, *overrides, template="qwen2_5"):
            return stack.enter_context(open_stage(job, chat_model(template), environment, *overrides))

        yield make
