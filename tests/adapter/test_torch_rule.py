import pytest
from torch_models import assert_same_weights, build, torch, train, train_alone

import shardparam as sp


@pytest.mark.parametrize(
    ("name", "whole"),
    [
        ("Adafactor", True),
        ("NAdam", True),
        ("NAdam", False),
        ("ASGD", False),
        ("Rprop", True),
        ("Rprop", False),
        ("RMSprop", False),
    ],
)
@pytest.mark.parametrize("shard", [None, "dp"])
def test_a_class_of_pytorchs_matches_one_process_and_resumes(name, whole, shard, tmp_path):
    cls = getattr(torch.optim, name)

    def run(steps):
        model, reference = build("plain"), build("plain")
        optimizer = sp.torch.optimizer(sp.from_torch(model, shard=shard), cls, 0.01, whole=whole)
        if steps[0]:
            sp.load(tmp_path / "c", optimizer.params, optimizer)
        train("plain", model, optimizer, sp.world(), steps)
        sp.save(tmp_path / "c", optimizer.params, optimizer)
        train_alone("plain", reference, cls(reference.parameters(), 0.01), range(steps[-1] + 1))
        assert_same_weights(model, reference, 1e-8)

    sp.simulate(run, [0, 1], ranks=3)
    sp.simulate(run, [2, 3], ranks=2)


@pytest.mark.parametrize(("name", "message"), [("LBFGS", "closure"), ("Adafactor", "whole=True")])
def test_a_class_that_cannot_be_split_so_is_refused(name, message):
    with pytest.raises(ValueError, match=message):
        sp.torch.optimizer(sp.from_torch(build("plain")), getattr(torch.optim, name), 0.1, whole=False)
