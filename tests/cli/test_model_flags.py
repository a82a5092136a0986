"""The flags for images, and those that say what kind of model is served."""

import pytest

from headway import EngineConfig, serving

BATCH = "run-batch -i in -o out"


@pytest.mark.parametrize(
    ("flags", "max_images"),
    [
        ("", 999),
        ("--language-model-only", 0),
        ("--language_model_only True", 0),
        ("--language-model-only=yes", 0),
        ("--no-language-model-only", 999),
        ("--no-language-model-only false", 0),
        ("""--limit-mm-per-prompt '{"image": 0.0, "audio": 0}'""", 0),
        ("""--limit-mm-per-prompt '{"video": 0}'""", 999),
        ("""--limit-mm-per-prompt '{"image": {"count": 3, "width": 512}}'""", 3),
        ("--limit-mm-per-prompt image=4,video=0", 4),
        ("--limit-mm-per-prompt.video 0 --limit-mm-per-prompt.image.count 2", 2),
        ("--limit-mm-per-prompt.image 2 --language-model-only", 0),
    ],
)
def test_limit_on_images_takes_vllms_spellings(run, flags, max_images):
    assert run(f"serve m {flags}").config.max_images == max_images


@pytest.mark.parametrize(
    ("flags", "runner", "convert"),
    [
        ("--runner pooling --convert embed", "pooling", "embed"),
        ("--runner Generate --convert None", "generate", "none"),
        ("--task generate", "generate", "auto"),
        ("--task embed --runner pooling", "pooling", "embed"),
        ("--task classify", "pooling", "classify"),
        ("--task score", "pooling", "auto"),
    ],
)
def test_task_stands_for_runner_and_convert(run, flags, runner, convert):
    assert run(f"serve m {flags}").config == EngineConfig("m", runner=runner, convert=convert)


def test_flags_file_and_variables_give_the_same_settings(run, monkeypatch):
    monkeypatch.setattr(serving, "hide_torch", lambda _: None)
    expected = EngineConfig(
        "m",
        pooler_config={"pooling_type": "MEAN"},
        limit_mm_per_prompt={"image": 2},
        mm_processor_kwargs={"size": {"longest_edge": 512}},
        allowed_media_domains=["a.example", "::1"],
    )
    flags = "--override-pooler-config.pooling_type MEAN --limit-mm-per-prompt image=2"
    flags += " --mm-processor-kwargs.size.longest_edge 512 --allowed-media-domains A.example. [0::1]"
    file = """
        pooler-config: {pooling_type: MEAN}
        limit-mm-per-prompt.image: 2
        mm-processor-kwargs:
          size: {longest_edge: 512}
        allowed-media-domains: [a.example, "::1"]
    """
    variables = {
        "POOLER_CONFIG": '{"pooling_type": "MEAN"}',
        "LIMIT_MM_PER_PROMPT": "image=2",
        "MM_PROCESSOR_KWARGS": '{"size": {"longest_edge": 512}}',
        "ALLOWED_MEDIA_DOMAINS": "a.example ::1",
    }
    assert run(f"serve m {flags}").config == expected
    assert run(f"run-batch m -i in -o out {flags}").open.args[0] == expected
    assert run("serve m", file).config == expected
    assert run("serve m", **variables).config == expected


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--task embed --runner generate", "--task embed and --runner generate disagree"),
        ("--task transcription", "--task"),
        ("--limit-mm-per-prompt image=1,video=1", "must have 0 for 'video'"),
        ("--limit-mm-per-prompt.image -1", "--limit-mm-per-prompt must be like"),
        ("--limit-mm-per-prompt 4", "--limit-mm-per-prompt must be a JSON object"),
        ("--mm-processor-kwargs []", "--mm-processor-kwargs must be a JSON object"),
        ("--allowed-media-domains https://me:SECRET@a.example", "without a scheme"),
        ("--allowed-media-domains a.example:443", "a port"),
        ("--allowed-media-domains *.example", "a wildcard"),
    ],
)
def test_bad_value_is_refused(run, flags, reason):
    result = run(f"serve m {flags}")
    assert result.status
    assert reason in result.error
    assert "SECRET" not in result.error


def test_batch_for_another_server_takes_only_the_flags_that_ask_for_text(run):
    batch = f"{BATCH} --url http://127.0.0.1:1"
    flags = "--language-model-only --limit-mm-per-prompt image=0 --runner generate --task generate --convert none"
    assert run(f"{batch} {flags}").status == 0
    for flag in ("--runner pooling", "--limit-mm-per-prompt image=2", "--allowed-media-domains a.example"):
        assert "can't change the server" in run(f"{batch} {flag}").error
