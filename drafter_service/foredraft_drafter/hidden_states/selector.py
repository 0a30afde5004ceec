"""DFlash2's selector: scores each position's candidates, given the token before."""

import numpy as np
import torch
from numpy.typing import NDArray

from foredraft_drafter.hidden_states.runner import Prediction
from foredraft_drafter.hidden_states.transfers import download, upload
from foredraft_engine.checkpoint import Checkpoint
from foredraft_engine.drafter_config import DFlash2Config


class Selector:
    def __init__(
        self, checkpoint: Checkpoint, config: DFlash2Config, vocab_size: int, device: torch.device
    ) -> None:
        def read(side: str) -> torch.Tensor:
            # The published files lack the suffix, and those that the authors' package saves may have it.
            name = f"candidate_selector.{side}_codebook"
            name = name if name in checkpoint else f"{name}.weight"
            return checkpoint.read(name, vocab_size, config.selector_rank).to(device, copy=True)

        self.top_k = config.selector_top_k
        self._predecessors, self._successors = read("predecessor"), read("successor")

    def score(self, prediction: Prediction, known_parents: NDArray[np.int32]) -> torch.Tensor:
        """Bans all but the candidates in the logits, and downloads `BlockStep.accept_selector`'s table."""
        logits, projected = prediction
        best, candidates = logits.topk(self.top_k)
        logits.fill_(-torch.inf).scatter_(1, candidates, best)
        # A block's first row gets another block's candidates, and nothing asks for them.
        parents = torch.cat([upload(known_parents, logits.device)[:, None], candidates.roll(1, 0)], dim=1)
        pairs = (self._predecessors[parents] * projected[:, None]) @ self._successors[candidates].float().mT
        return download(torch.cat([candidates[:, None].float(), best[:, None], pairs], dim=1))
