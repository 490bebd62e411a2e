"""SHIM: use lit_linreg.engine.config."""

from lit_linreg.engine.config import Flags, config_text, config_tree, flags_of, is_npy
from lit_linreg.engine.config import absolute_if_path as from_anywhere

__all__ = ["Flags", "config_text", "config_tree", "flags_of", "from_anywhere", "is_npy"]
