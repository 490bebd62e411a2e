"""config.yaml: the options of a command, such that they start a new run from any folder."""

import re
from pathlib import Path

import yaml
from jsonargparse import ArgumentParser, Namespace


class _Dumper(yaml.SafeDumper):
    """Quotes a name such as 1e3, which is text to PyYAML but a number to the parser."""


_Dumper.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?[\d_.]+[eE][-+]?\d+$"), list("-+.0123456789")
)


def rerun_config(parser: ArgumentParser, options: Namespace) -> str:
    tree = yaml.safe_load(parser.dump(options, skip_none=False, skip_validation=True))
    for key in ("run_dir", "ckpt_path"):
        tree.pop(key, None)
    data = tree["data"].get("init_args", {})
    for key in data:
        value = options[f"data.init_args.{key}"]
        file = key in ("path", "cache_dir") or (
            key == "target" and str(value).lower()[-4:] == ".npy"
        )
        if value and file:
            data[key] = str(Path(value).expanduser().absolute())
        elif isinstance(value, list) and all(isinstance(name, str) for name in value):
            data[key] = list(value)  # the parser's dump has read each name as YAML once more
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
