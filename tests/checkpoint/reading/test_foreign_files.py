"""Other people's files, and ours in their tools."""

import json
import os
import sys

import jobs
import ml_dtypes
import numpy as np
import pytest
from expect import noise, peak_memory, same_bits, two_axes
from safetensors.numpy import load_file, save_file

import shardparam as sp
from shardparam.cli import main

WORDS = np.array([0x3F80, 0xC020], np.uint16).view(sp.bfloat16)
TENSORS = {"a": WORDS, "ids": np.arange(6).reshape(2, 3), "scalar": np.array(2.5, np.float32), "none": np.zeros((0, 2))}


def indexed_model(folder):
    """As the Hugging Face cache has it: links to files with other names."""
    (folder / "blobs").mkdir()
    (snapshot := folder / "snapshot").mkdir()
    files = {f"model-0000{n}-of-00002.safetensors": names for n, names in [(1, ["a", "none"]), (2, ["ids", "scalar"])]}
    for n, (file, names) in enumerate(files.items()):
        save_file({name: TENSORS[name] for name in names}, folder / "blobs" / str(n))
        (snapshot / file).symlink_to(f"../blobs/{n}")
    index = {"weight_map": {name: file for file, names in files.items() for name in names}}
    (snapshot / "model.safetensors.index.json").write_text(json.dumps(index))
    (snapshot / "._model.safetensors").write_text("left by macOS")
    return snapshot


def assert_holds(found, expected):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        same_bits(found[name], value)


def read(path):
    return {name: tensor.read() for name, tensor in sp.open_checkpoint(path).items()}


def test_a_model_folder_goes_in_and_out_bit_for_bit(tmp_path):
    def convert():
        sp.save(tmp_path / "c", [sp.Parameter(tensor, name) for name, tensor in sp.open_checkpoint(model).items()])

    model = indexed_model(tmp_path)
    assert read(model)["a"].tolist() == [1.0, -2.5]
    sp.simulate(convert, ranks=2)
    assert main(["merge", str(tmp_path / "c"), str(tmp_path / "one.safetensors")]) == 0
    assert_holds(load_file(tmp_path / "one.safetensors"), TENSORS)
    assert main(["merge", str(tmp_path / "one.safetensors"), str(tmp_path / "hf"), "--max-shard-size", "10B"]) == 0
    index = json.loads((tmp_path / "hf" / "model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) > 1 and index["metadata"]["total_size"] == 56
    assert_holds({name: load_file(tmp_path / "hf" / file)[name] for name, file in index["weight_map"].items()}, TENSORS)
    (model / "model.safetensors.index.json").unlink()
    assert_holds(read(model), TENSORS)
    (model / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(sp.CheckpointError, match="lacks model-00002"):
        read(model)


def test_ambiguous_folders_are_refused(tmp_path):
    model = indexed_model(tmp_path)
    save_file(TENSORS, model / "model.safetensors")
    with pytest.raises(sp.CheckpointError, match="two models"):
        read(model)
    (model / "model.safetensors.index.json").unlink()
    with pytest.raises(sp.CheckpointError, match="more than one model"):
        read(model)
    with pytest.raises(sp.CheckpointError, match=r"no \.safetensors"):
        read(tmp_path)


def test_the_model_is_chosen_as_hugging_face_does(tmp_path):
    model = indexed_model(tmp_path)
    other = {"a": np.zeros(2), "other": np.zeros(1)}
    save_file(other, model / "consolidated.safetensors")
    (model / "consolidated.safetensors.index.json").write_text(
        json.dumps({"weight_map": dict.fromkeys(other, "consolidated.safetensors")})
    )
    assert_holds(read(model), TENSORS)
    assert_holds(read(model / "model.safetensors.index.json"), TENSORS)
    assert_holds(read(model / "consolidated.safetensors.index.json"), other)
    save_file(other, tmp_path / "model.fp16.safetensors")
    assert_holds(read(tmp_path), other)
    save_file(TENSORS, tmp_path / "model.safetensors")
    assert_holds(read(tmp_path), TENSORS)
    (tmp_path / "pytorch_model.bin").write_bytes(b"PK" + bytes(100))
    with pytest.raises(sp.CheckpointError, match="pickles are never read"):
        read(tmp_path / "pytorch_model.bin")


def test_a_dtype_that_nobody_asks_for_does_no_harm(tmp_path):
    tensors = {"a": ("F32", [1], 0, 4), "scale": ("F8_E8M0", [1], 4, 5), "packed": ("F4", [2], 5, 6)}
    header = json.dumps({n: {"dtype": d, "shape": s, "data_offsets": o} for n, (d, s, *o) in tensors.items()}).encode()
    (tmp_path / "m.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + b"\0\0\x80\x3f\x80\0")
    sp.load(tmp_path, [a := sp.Parameter(np.zeros(1), "a")])
    assert a.data == 1 and sp.open_checkpoint(tmp_path)["scale"].read() == 2 and main(["inspect", str(tmp_path)]) == 0
    with pytest.raises(sp.CheckpointError, match="'packed' has the packed dtype F4"):
        sp.load(tmp_path, [sp.Parameter(np.zeros(2), "packed")])


def test_8_bit_floats_widen(tmp_path):
    save_file({"a": np.array([1.5, -2], ml_dtypes.float8_e4m3fn)}, tmp_path / "m.safetensors")
    p = sp.Parameter(sp.initializer(0, 2, sp.bfloat16), "a")
    sp.load(tmp_path, [p])
    assert p.data.tolist() == read(tmp_path)["a"].tolist() == [1.5, -2]


def test_shards_far_above_the_scratch_budget_merge_within_it(tmp_path):
    def save():
        p = sp.Parameter(sp.initializer("uniform", (5000, 10001)), "w", layout=two_axes().layout(None, "dp"))
        sp.save(tmp_path / "c", [p])
        return p.gather()

    expected = sp.simulate(save, ranks=2)[0]
    peak, _ = peak_memory(lambda: main(["merge", str(tmp_path / "c"), str(tmp_path / "m.safetensors")]))
    assert peak < 32 << 20
    assert np.array_equal(load_file(tmp_path / "m.safetensors")["w"], expected)


def test_pytorch_reads_our_checkpoint(tmp_path):
    torch = pytest.importorskip("torch")
    import torch.distributed.checkpoint as dcp

    values = {"w": noise(0, (67, 71), np.float32), "b": noise(1, 5000, np.float32), "scalar": TENSORS["scalar"]}

    def save():
        layouts = {"w": two_axes().layout(None, "tp")}
        optimizer = sp.optim.Adam([sp.Parameter(v, name, layout=layouts.get(name)) for name, v in values.items()])
        sp.save(tmp_path / "c", optimizer.params, optimizer)

    sp.simulate(save, ranks=6)
    state = {name: torch.zeros(value.shape) for name, value in values.items()}
    with pytest.warns(UserWarning, match="single process"):
        dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(str(tmp_path / "c")))
    assert_holds({name: tensor.numpy() for name, tensor in state.items()}, values)


def test_we_read_what_pytorch_writes_from_two_ranks(tmp_path):
    pytest.importorskip("torch")
    code = """
        import torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
        from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
        dist.init_process_group("gloo", f"file://{sys.argv[1]}/store", rank=int(sys.argv[2]), world_size=2)
        mesh, whole = init_device_mesh("cpu", (2,)), torch.arange(35.0).reshape(7, 5)
        state = {f"dim{d}": distribute_tensor(whole, mesh, [Shard(d)]) for d in (0, 1)} | {"whole": whole}
        dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter(f"{sys.argv[1]}/c", save_distributed=True))
        dist.barrier()
        os._exit(0)  # Gloo's threads can crash an orderly exit
        """
    command = [sys.executable, jobs.script(tmp_path, code), tmp_path]
    for process in [jobs.start([*command, rank], env={"GLOO_SOCKET_IFNAME": "lo"}) for rank in range(2)]:
        assert jobs.finish(process).status == 0
    assert len(os.listdir(tmp_path / "c")) == 2
    whole = np.arange(35, dtype=np.float32).reshape(7, 5)
    assert_holds(read(tmp_path / "c"), dict.fromkeys(["dim0", "dim1", "whole"], whole))


@pytest.mark.parametrize("files", [("model.fp16", "head"), ("model", "model.vision")])
def test_only_a_repeat_of_the_same_weights_is_passed_over(files, tmp_path):
    for name in files:
        save_file({name: np.zeros(1)}, tmp_path / f"{name}.safetensors")
    assert sp.open_checkpoint(tmp_path).keys() == set(files)
