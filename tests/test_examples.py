import re

import jobs
import pytest

EXAMPLES = jobs.ROOT / "examples"
pytestmark = pytest.mark.launches


def train(how, ranks, *words):
    out = jobs.passes(jobs.launch(how, ranks, EXAMPLES / "train_lm.py", "--steps", 60, *words))
    return float(re.fullmatch(r"final loss (\d+\.\d{6})", out.splitlines()[-1])[1])


@pytest.fixture(scope="module")
def one_rank():
    return train("simulate", 1)


@pytest.mark.parametrize(("ranks", "tp"), [(1, 1), (2, 1), (3, 1), (4, 1), (4, 2), (3, 3)])
def test_the_loss_does_not_depend_on_the_split(ranks, tp, one_rank):
    real = train("run", ranks, "--tp", tp)
    assert real == train("simulate", ranks, "--tp", tp)
    assert real == pytest.approx(one_rank, abs=1e-3) and real < 2.6


def test_the_loss_does_not_depend_on_the_micro_batches(one_rank):
    assert train("run", 4, "--tp", 2, "--micro-batches", 5) == pytest.approx(one_rank, abs=1e-3)


def test_plain_mpirun_resumes_on_other_ranks(one_rank, tmp_path):
    assert train("run", 4, "--tp", 2, "--steps", 30, "--checkpoint", tmp_path) > one_rank + 0.1
    assert train("mpirun", 3, "--checkpoint", tmp_path) == pytest.approx(one_rank, abs=1e-3)


@pytest.mark.parametrize("text", [b"ab", "Grüße, 世界\r\n".encode("utf-16"), bytes(range(256))])
def test_any_text_is_learned(text, tmp_path):
    (tmp_path / "text").write_bytes(text)
    assert train("simulate", 2, "--text", tmp_path / "text") < 0.5


def test_an_empty_text_is_refused(tmp_path):
    (tmp_path / "text").touch()
    outcome = jobs.run(jobs.launch("run", 2, EXAMPLES / "train_lm.py", "--text", tmp_path / "text"))
    assert outcome.status == 2 and "is empty" in outcome.err


@pytest.mark.parametrize(
    ("name", "ranks", "expected"),
    [
        ("mindspore_triple", 4, r"(?s)slice 0, which starts with (\S+).*rank 2 holds slice 0, which starts with \1"),
        ("layerwise", 3, "1.0 2.0 3.0"),
        ("fully_sharded", 3, r"(?s)step  0  loss 0\.2.*step 99  loss 0\.0[0-4]"),
        ("jax_gradients", 4, r"final loss 0\.00"),
    ],
)
def test_short_examples(name, ranks, expected):
    if name == "jax_gradients":
        pytest.importorskip("jax")
    real, simulated = (jobs.passes(jobs.launch(how, ranks, EXAMPLES / f"{name}.py")) for how in ("run", "simulate"))
    assert real == simulated and re.search(expected, real), real


def test_an_exact_run_has_the_same_bits_after_it_moves_to_fewer_ranks(tmp_path):
    def digest(how, ranks, steps, *words):
        command = jobs.launch(how, ranks, EXAMPLES / "train_lm.py", "--exact", "--steps", steps, *words)
        return re.search(r"digest of the weights (\w+)", jobs.passes(command, env={"OMP_NUM_THREADS": "1"}))[1]

    halfway = digest("run", 4, 10, "--checkpoint", tmp_path)
    assert digest("run", 3, 20, "--checkpoint", tmp_path) == digest("simulate", 1, 20) != halfway


@pytest.mark.parametrize(
    ("name", "option"), [("pipeline", "--stages"), ("stages_and_experts", "--stages"), ("recommender", "--shards")]
)
def test_placed_examples_equal_one_process_and_resume_under_another_placement(name, option, tmp_path):
    def losses(how, ranks, size, steps, *words):
        out = jobs.passes(jobs.launch(how, ranks, EXAMPLES / f"{name}.py", option, size, "--steps", steps, *words))
        return [float(loss) for loss in re.findall(r"loss (\S+)", out)]

    if name == "stages_and_experts":
        pytest.importorskip("torch")
    alone, first = losses("simulate", 1, 1, 30), losses("run", 4, 2, 20, "--checkpoint", tmp_path)
    assert first + losses("simulate", 3, 3, 30, "--checkpoint", tmp_path) == pytest.approx(alone, rel=1e-3)
    assert alone[-1] < 0.95 * alone[0]
