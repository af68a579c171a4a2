"""The layers that replace softmax attention. Importing a mixer registers it."""

from linconvert.linattn.mixer.base import SequenceMixer, cache_layout, make_mixer, mixer_class, register_mixer
from linconvert.linattn.mixer.hybrid import Mixer

__all__ = ["Mixer", "SequenceMixer", "cache_layout", "make_mixer", "mixer_class", "register_mixer"]
