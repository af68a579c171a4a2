"""The plugin beside a vLLM that it cannot work with."""

import sys

import pytest
from transformers import CONFIG_MAPPING, AutoConfig

from linconvert.serve import plugin
from support.students import make_student
from support.tiny import teacher_config


@pytest.mark.parametrize(("version", "reason"), [("0.26.0", "is too old"), ("1.4.0rc1", "has changed")])
def test_only_converted_models_are_refused_and_in_one_line(monkeypatch, tmp_path, version, reason):
    monkeypatch.setattr(plugin, "version", lambda name: version)
    monkeypatch.setitem(sys.modules, "linconvert.serve.vllm.startup", None)
    monkeypatch.setattr(CONFIG_MAPPING, "_extra_content", {})
    make_student().config.save_pretrained(tmp_path / "student")
    teacher_config("llama").save_pretrained(tmp_path / "teacher")

    plugin.register()
    assert AutoConfig.from_pretrained(tmp_path / "teacher").model_type == "llama"
    with pytest.raises(ValueError, match=rf"^vLLM {version} {reason}.*: converted models need vLLM 0.32 to [^\n]*$"):
        AutoConfig.from_pretrained(tmp_path / "student", trust_remote_code=False)
