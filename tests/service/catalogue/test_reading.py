"""The operator's YAML, and what a server makes of it when it starts."""

import re
from contextlib import closing

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from tunewright.errors import SpecError
from tunewright.service import db
from tunewright.service.api import unknown_field_warnings
from tunewright.service.catalogue.catalogue import CONFIGS, TARGETS, open_catalogue
from tunewright.service.catalogue.schemas import PodSpec, read_catalogue
from tunewright.service.db import Database
from tunewright.service.server import Settings

from support.outside import shared

MODEL = """\
my/model:
  description: Für alle
  model_uri: hf://org/model
  micro_batch_size: 2
  max_seq_length: 64
  training_options:
    - {training_type: sft, finetuning_type: lora, num_gpus: 1}
"""
LATER = """\
customizationTargets:
  overrideExistingTargets: OVERRIDE
  targets:
    my/model@1: {model_uri: "hf://org/model", enabled: false, num_parameters: SIZE}
customizationConfigTemplates:
  overrideExistingTemplates: OVERRIDE
  templates:
    my/config:
      target: my/model@1
      max_seq_length: SIZE
      training_options: [{training_type: sft, finetuning_type: lora, num_gpus: 1, micro_batch_size: 1}]
"""
BOMB = "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(60))


def later(size=1, override=True):
    return LATER.replace("SIZE", str(size)).replace("OVERRIDE", str(override))


@pytest.mark.parametrize("release", ["25.04", "25.06", "latest"])
def test_every_wrapping_of_nvidias_catalogue_reads_alike(release):
    whole = shared(f"reference/kubernetes/samples/{release}/nemocustomizer_config.yaml").read_text()
    keys = list(yaml.safe_load_all(whole))[-1]["data"]
    maps = {key: yaml.safe_load(text) for key, text in keys.items()}
    forms = [yaml.safe_dump(form, sort_keys=False) for form in (keys, maps)] + [keys.get("models", whole)]
    expected = read_catalogue(whole)
    assert all(read_catalogue(form) == expected for form in forms)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it(encoding):
    declared = read_catalogue(MODEL.replace("\n", "\r\n").encode(encoding))
    assert (declared.targets[0].description, declared.configs[0].training_options[0].micro_batch_size) == (
        "Für alle",
        2,
    )


def test_unknown_keys_are_named():
    text = MODEL.replace("description", "enable").replace("num_gpus: 1", "num_gpus: 1, nodes: 2")
    assert read_catalogue(text).ignored == [
        "my/model: enable (did you mean enabled?)",
        "my/model: training_options: 0: nodes (did you mean num_nodes?)",
    ]
    assert read_catalogue(later().replace("enabled", "active")).ignored == ["my/model@1: active"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "holds no catalogue"),
        ("apiVersion: v1\nkind: ConfigMap\ndata: {training: ''}", "holds no catalogue"),
        ("a: [", "not valid YAML at line 1"),
        ("models: 'a: ['", "The text of models is not valid YAML"),
        ("models: [a]", "should map each model's name"),
        ("customizationTargets: [a]", "customizationTargets: should be a map"),
        ("targets: 3", "targets should be a model's name"),
        (MODEL.encode("latin-1"), "not text in UTF-8"),
        (MODEL * 2, "line 8: the key my/model is repeated"),
        (f"{MODEL}---\n{MODEL}", "the target my/model twice"),
        (MODEL.replace("lora", "qlora"), "my/model: training_options.0.finetuning_type: Input should be 'lora'"),
        (MODEL.replace("max_seq_length", "length"), "my/model: max_seq_length: Field required"),
        (MODEL.replace("hf://org/model", "s3://bucket"), "my/model: model_uri should be"),
        (later().replace("target: my/model@1", "target: my/other"), "my/config: there is no target my/other"),
        ("a: &a [*a]", "over 200,000 values"),
        (BOMB, "over 200,000 values"),
        ("#" * 2**21, "at most 1 MiB"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_catalogue_names_its_fault_and_stores_nothing(tmp_path, text, cause):
    (path := tmp_path / "models.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    with closing(Database(None, tmp_path)) as database:
        db.upgrade_schema(database)
        with pytest.raises(SpecError, match=f"{re.escape(str(path))}.*{re.escape(cause)}"):
            open_catalogue(Settings(home=tmp_path, models=path), database)
        with database.read() as connection:
            assert not TARGETS.all(connection)


@given(st.data())
def test_any_damage_is_read_or_explained(data):
    text = data.draw(st.sampled_from([MODEL, later()]))
    word = data.draw(st.sampled_from(list(re.finditer(r"[^\s:,]+", text))))
    odd = ["[]", "{}", "null", "1", "-1", ".nan", "2020-13-01", "2020-01-01", "!!int a", "!!set {a}", "[1]", "{1: 2}"]
    try:
        declared = read_catalogue(
            text[: word.start()] + data.draw(st.sampled_from(odd) | st.text()) + text[word.end() :]
        )
    except SpecError as error:
        assert str(error).endswith(".")
    else:
        assert all(one.json_body()["name"] for one in (*declared.targets, *declared.configs))


def test_the_file_overrides_the_database_only_if_it_says_so(tmp_path, new_database):
    def start(*arguments):
        (path := tmp_path / "models.yaml").write_text(later(*arguments))
        open_catalogue(Settings(home=tmp_path, models=path), database)
        with database.read() as connection:
            return TARGETS.get(connection, "my/model@1"), CONFIGS.get(connection, "my/config")

    with closing(Database(new_database(), tmp_path)) as database:
        db.upgrade_schema(database)
        first = start(1, False)
        assert start(2, False) == start(1, True) == first
        target, config = start(2, True)
    assert (target.num_parameters, config.max_seq_length) == (2, 2)
    assert (target.id, target.download, config.id) == (first[0].id, first[0].download, first[1].id)


@pytest.mark.parametrize("key", ["toleration_seconds", "tolerationSeconds"])
def test_a_field_that_is_read_in_either_spelling_is_not_called_unknown(key):
    sent = {"tolerations": [{key: 5, "colour": "red"}]}
    read = PodSpec.model_validate(sent)
    assert read.tolerations[0].toleration_seconds == 5
    assert unknown_field_warnings(sent, read) == ["Ignored, since there is no such field: tolerations.colour."]
