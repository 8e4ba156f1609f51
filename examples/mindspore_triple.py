"""MindSpore's `[dev_mat, tensor_map, slice_shape]`, with a seed per shard.

shardparam run -n 4 examples/mindspore_triple.py
"""

import shardparam as sp

world = sp.world()
dev_mat = [world.size // 2, 2] if world.size % 2 == 0 else [world.size, 1]
draw = sp.init.PerShard(lambda rng, slice_shape: rng.standard_normal(slice_shape))
weight = sp.Parameter(sp.initializer(draw, (8, 4)), "weight")
weight.init_data([dev_mat, [0, -1], [8 // dev_mat[1], 4]])  # 0 is the rightmost axis: it cuts the rows
moment = weight.clone("moment", init="zeros")

firsts = world.all_gather(weight.data[0, 0])
if world.rank == 0:
    print(sp.draw(weight.layout, weight.shape))
    for rank, first in enumerate(firsts):
        print(f"rank {rank} holds slice {weight.layout.slice_index(rank)}, which starts with {first:+.4f}")
    print(moment, moment.clone_info)
