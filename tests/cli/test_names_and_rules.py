"""How --served-model-name and --priority-rule are given, and which rules are refused."""

import msgspec
import pytest

from headway import EngineConfig, StartupError

RULES = ("model:background=10", "header:User-Agent:My Bot/*=-3")


@pytest.mark.parametrize(
    ("given", "names"),
    [
        ({"command_line": "serve m --served-model-name a b"}, ("a", "b")),
        ({"command_line": "serve --served-model-name a m b a --model m"}, ("a", "m", "b")),
        ({"command_line": "serve --served-model-name a m"}, "a"),
        ({"file": "model: m\nserved-model-name: [a, b]"}, ("a", "b")),
        ({"MODEL": "m", "SERVED_MODEL_NAME": "My model"}, "My model"),
        ({"MODEL": "m", "SERVED_MODEL_NAME": '["My model", "b"]'}, ("My model", "b")),
    ],
)
def test_model_may_have_several_names(run, given, names):
    config = run(**given).config
    assert (config.model, config.served_model_name) == ("m", names)
    assert msgspec.json.decode(msgspec.json.encode(config), type=EngineConfig) == config


def test_rules_come_from_flags_the_file_and_the_variable(run):
    typed = run(f"serve --priority-rule {RULES[0]} --priority_rule '{RULES[1]}'").config
    assert typed.priority_rule == RULES
    assert run(file=f"priority-rule:\n  - {RULES[0]}\n  - {RULES[1]}").config == typed
    assert run(PRIORITY_RULE=msgspec.json.encode(RULES).decode()).config == typed
    assert run(PRIORITY_RULE="model:a=1 model:b=2").config.priority_rule == ("model:a=1", "model:b=2")


@pytest.mark.parametrize(
    "rule",
    ["", "a=1", "model:a", "model:=1", "model:a=", "model:a=1.5", "model:a =1", "key:a=1", "header:a=1", "header:a:=1"],
)
def test_malformed_rule_is_refused_by_its_number(refusal, rule):
    assert "--priority-rule number 2 must be model:NAME" in refusal(
        f"serve --priority-rule={RULES[0]} --priority-rule '{rule}'"
    )


@pytest.mark.parametrize(
    ("rules", "problem"),
    [
        (["header:Authorization:Bearer SECRET=2147483648"], "fits 32 bits"),
        (["header:X-A:SECRET=1", "header:x-a:SECRET=2"], "number 2 would never apply: number 1"),
        (["header:A B:SECRET=1"], "must be model:NAME"),
        (["model:SECRET\n=1"], "printable"),
        ([f"model:{'SECRET' * 200}=1"], "at most 1024"),
        ([f"model:{number}=1" for number in range(257)], "at most 256 times"),
        ("model:SECRET=1", "a list of texts"),
    ],
)
def test_other_bad_rules_are_refused_and_not_quoted(rules, problem):
    with pytest.raises(StartupError, match=problem) as raised:
        EngineConfig(priority_rule=rules)
    assert "SECRET" not in str(raised.value)


def test_rules_need_priorities_and_their_origin_is_named(refusal):
    line = refusal("serve --scheduling-policy fcfs", PRIORITY_RULE=RULES[0])
    assert "needs --scheduling-policy priority" in line
    assert "was set by HEADWAY_PRIORITY_RULE" in line
    assert "must be a JSON list of strings" in refusal(PRIORITY_RULE='["model:a=1", 5]')


def test_batch_for_a_server_asks_for_the_first_name(run):
    command_line = "run-batch -i a -o b --url http://localhost"
    assert run(command_line, f"served-model-name: [a, b]\npriority-rule: {RULES[0]}").defaults.model == "a"


def test_replicas_of_a_local_model_keep_all_its_names(tmp_path):
    from headway import EngineConfig
    from headway.cluster.deployment import _with_absolute_paths

    assert _with_absolute_paths(EngineConfig(str(tmp_path), served_model_name=["a", "b"])).model_names == ["a", "b"]
