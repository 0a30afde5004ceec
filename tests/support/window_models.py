"""Tiny models with sliding windows, and contexts of many windows."""

from support.tiny_models import FAMILY_SETTINGS, save_model

# Windows alone, five window layers to a full one, and two shapes of layer.
WINDOW_FAMILIES = ["mistral", "gemma 3", "gemma 4, shared KV"]


def save_window_model(folder, family, **settings):
    return save_model(folder, **FAMILY_SETTINGS[family] | {"max_position_embeddings": 2048} | settings)
