"""The whole layer."""

from .module import GatedDeltaNet, LayerCache

__all__ = ["GatedDeltaNet", "LayerCache"]
