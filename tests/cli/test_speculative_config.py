"""--speculative-config, in all of vLLM's spellings."""

import pytest

from headway import EngineConfig
from headway.engine.speculative_config import Speculation
from headway.errors import StartupError

DRAFT = Speculation("draft_model", 3, model="a/b")


@pytest.mark.parametrize(
    "flags",
    [
        """--speculative-config '{"method": "draft_model", "model": "a/b", "num_speculative_tokens": 3}'""",
        """--speculative_config='{"model": "a/b", "num_speculative_tokens": 3, "revision": null}'""",
        """-sc '{"model": "a/b"}' -sc.num_speculative_tokens=3""",
        "--speculative-config.model a/b --speculative-config.num-speculative-tokens 3",
        "--spec-method draft_model --spec-model a/b --spec-tokens 3",
        """--spec-tokens 3 -sc '{"model": "a/b", "draft_tensor_parallel_size": 1, "draft_sample_method": "greedy"}'""",
    ],
)
def test_command_lines(run, flags):
    assert run(f"serve m {flags}").config.speculation == DRAFT


@pytest.mark.parametrize(
    "file",
    [
        "speculative-config:\n  model: a/b\n  num_speculative_tokens: 3",
        """speculative_config: '{"model": "a/b", "num_speculative_tokens": 3}'""",
        """speculative_config: {"model": "a/b", "num_speculative_tokens": 3}""",
        "speculative-config.model: a/b\nspeculative-config.num_speculative_tokens: 3",
        "spec-model: a/b\nspec-tokens: 3",
    ],
)
def test_config_files(run, file):
    assert run("serve m", file).config.speculation == DRAFT


def test_run_batch_and_variables(run):
    started = run("run-batch -i in -o out --spec-tokens 3", SPECULATIVE_CONFIG='{"model": "a/b"}')
    assert started.open.args[0].speculation == DRAFT


def test_none_turns_off_what_a_file_has_set(run):
    assert run("serve m --speculative-config None", "speculative-config:\n  model: a/b").config.speculation is None


def test_shortcut_that_disagrees_is_refused(run):
    assert "--spec-model and the model in" in run("serve m --spec-model a -sc.model b").error


@pytest.mark.parametrize(
    ("fields", "ngrams"),
    [
        ({"method": "ngram"}, (4, 2)),
        ({"model": "[ngram]", "prompt_lookup_max": 3}, (3,)),
        ({"method": "ngram_gpu", "prompt_lookup_min": 5}, (5,)),
        ({"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 10}, (10, 5, 2, 1)),
        ({"method": "ngram", "prompt_lookup_min": 3, "prompt_lookup_max": 4}, (4, 3)),
    ],
)
def test_lengths_that_are_looked_up(fields, ngrams):
    assert EngineConfig(speculative_config=fields).speculation.ngrams == ngrams


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({}, 'needs a "model"'),
        ("ngram", "must be a mapping"),
        ({"method": "eagle3", "model": "a/b"}, "method must be ngram, draft_model or mtp, not 'eagle3'"),
        ({"method": "ngram", "model": "a/b"}, "model must be left out"),
        ({"method": "mtp", "model": "a/b"}, "leave out model"),
        ({"method": 3}, "method must be text"),
        ({"model": "a/b", "num_speculative_tokens": 0}, "num_speculative_tokens must be an integer from 1 to 64"),
        ({"model": "a/b", "num_speculative_tokens": True}, "num_speculative_tokens must be an integer"),
        ({"model": "a/b", "num_speculative_token": 3}, "Did you mean 'num_speculative_tokens'"),
        ({"model": "a/b", "prompt_lookup_max": 3}, "draft_model, --speculative-config can't have 'prompt_lookup_max'"),
        ({"model": "a/b", "quantization": "bnb"}, "quantization must be one of"),
        ({"model": "a/b", "parallel_drafting": True}, "parallel_drafting must be false"),
        ({"model": "a/b", "rejection_sample_method": "synthetic"}, "rejection_sample_method must be"),
        ({"model": "a/b", "code_revision": "v2"}, "code_revision must be its revision"),
        ({"model": "a/b", "max-model-len": 9, "max_model_len": 9}, "has a key twice"),
        ({"method": "ngram", "prompt_lookup_min": 4, "prompt_lookup_max": 3}, "at most its prompt_lookup_max"),
    ],
)
def test_bad_fields_are_refused_by_name(fields, cause):
    with pytest.raises(StartupError, match=cause):
        EngineConfig(speculative_config=fields)


@pytest.mark.parametrize(
    ("settings", "cause"), [({"speculative_ngram": 2}, "not both"), ({"tensor_parallel_size": 2}, "other ranks")]
)
def test_flags_that_do_not_go_with_a_draft_model_are_refused(settings, cause):
    with pytest.raises(StartupError, match=cause):
        EngineConfig(speculative_config={"model": "a/b"}, **settings)
