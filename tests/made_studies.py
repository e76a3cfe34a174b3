"""A study that takes seconds."""

import json


def small_study(folder, **changes):
    sizes = {"layers": 1, "heads": 2, "head_dim": 12, "width": 24, "ffn": 32, "action_width": 16, "action_ffn": 16}
    study = {
        "record": {"tasks": ["button-press"], "demos": 1},
        "settings": {
            "model": sizes | {"action_steps": 2},
            "prepare": {"tile_height": 32, "tile_width": 32},
            "train": {"steps": 2, "global_batch": 4, "lr": 2e-3},
            "validation": {"windows": 4},
            "launch": {"device": "cpu"},
        },
        "paradigms": ["simple"],
        "splits": {"full": None},
        "eval": {"benchmark": "metaworld", "tasks": "button-press", "trials": 2, "max_steps": 30, "workers": 1},
        "columns": {"clean": {"full": None}},
    }
    (folder / "study.yaml").write_text(json.dumps(study | changes))
    return str(folder / "study.yaml")
