"""The progress of self-training, saved so that `--resume` can continue it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from train.fit.state import load_state_file, save_state_file
from train.footage.candidates import Candidates

PROGRESS_FILE = "adaptation.state"
# The key in the file for each field that holds `Candidates`.
CANDIDATE_KEYS = {"teacher_candidates": "first_opinion", "candidates": "opinion"}


@dataclass
class SelfTrainingState:
    """The state of self-training between epochs."""

    names: list[str]
    teacher: str
    teacher_candidates: list[Candidates]
    """The teacher's uncalibrated candidates for each frame. Empty if ground-truth labels replace the teacher."""
    candidates: list[Candidates] = field(default_factory=list)
    """The calibrated candidates that the current round trains on."""
    weights: dict[str, torch.Tensor] = field(default_factory=dict)
    """The model after the last round that was accepted."""
    rounds: list[dict[str, Any]] = field(default_factory=list)
    epochs_done: int = 0
    """In the current round."""
    trainer: dict[str, Any] = field(default_factory=dict)

    def save(self, directory: Path) -> None:
        contents = dict(vars(self))
        for name, key in CANDIDATE_KEYS.items():
            contents[key] = [tuple(map(torch.tensor, (frame.xyxy, frame.class_scores))) for frame in contents.pop(name)]
        save_state_file(contents, directory / PROGRESS_FILE)

    @classmethod
    def load(cls, directory: Path) -> "SelfTrainingState | None":
        """Load the saved progress, or return None if there is none."""
        if not (directory / PROGRESS_FILE).exists():
            return None
        contents = load_state_file(directory / PROGRESS_FILE)
        for name, key in CANDIDATE_KEYS.items():
            contents[name] = [Candidates(xyxy.numpy(), scores.numpy()) for xyxy, scores in contents.pop(key)]
        return cls(**contents)
