"""The layers that replace softmax attention. Importing a mixer registers it."""

from linconvert.linattn.mixer.base import SequenceMixer, cache_layout, make_mixer, mixer_class, register_mixer
from linconvert.linattn.mixer.delta import GatedDeltaNet
from linconvert.linattn.mixer.hybrid import Mixer
from linconvert.linattn.mixer.mamba2 import Mamba2

__all__ = [
    "GatedDeltaNet",
    "Mamba2",
    "Mixer",
    "SequenceMixer",
    "cache_layout",
    "make_mixer",
    "mixer_class",
    "register_mixer",
]
