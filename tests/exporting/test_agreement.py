import pytest
import torch

from hf_sfod import InputError
from hf_sfod.exporting.agreement import require_agreement
from hf_sfod.models import Detections


@pytest.mark.parametrize(("score", "advice"), [(0.9, "please report this"), (1.0, "saturated")])
def test_require_agreement_mentions_ties_only_for_saturated_scores(score, advice):
    scores, labels = torch.tensor([score]), torch.tensor([0])
    expected = Detections(torch.tensor([[0.0, 0, 10, 10]]), scores, labels)
    actual = Detections(torch.tensor([[2.0, 2, 12, 12]]), scores, labels)
    with pytest.raises(InputError, match=advice):
        require_agreement([(expected, actual)])
