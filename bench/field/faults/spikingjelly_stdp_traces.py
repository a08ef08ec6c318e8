# /// script
# dependencies = ["loguru==0.7.3", "matplotlib==3.11.2", "scipy==1.17.1", "tensorboard==2.20.0", "tqdm==4.70.2"]
#
# [tool.field]
# batch = 2
# release = "spikingjelly==0.0.0.0.14"
# fixed = "spikingjelly==2.0.0"
# rule = "SG861"
# places = { "spikingjelly/activation_based/learning.py" = [255, 256, 299] }
# source = "https://github.com/fangwei123456/spikingjelly/commit/1e6d44fccc3cdbfbd9cf052ff40151680377c656"
# ///
"""The STDP learner records spikes with their graphs. Its traces chain those graphs from step to step, and so does the
update that it writes to `weight.grad`, although no backward ever runs."""

import torch
from spikingjelly.activation_based import functional, learning, neuron

torch.manual_seed(0)
synapse = torch.nn.Linear(8, 4, bias=False)
torch.nn.init.uniform_(synapse.weight, 0.1, 0.5)
cells = neuron.IFNode()
learner = learning.STDPLearner(step_mode="s", synapse=synapse, sn=cells, tau_pre=2.0, tau_post=3.0)
start = synapse.weight.detach().clone()
optimizer = torch.optim.SGD(synapse.parameters(), lr=0.005)

with_graph = 0
for _ in range(16):
    optimizer.zero_grad()
    cells(synapse((torch.rand(2, 8) < 0.4).float()))
    learner.step(on_grad=True)
    optimizer.step()
    functional.reset_net(cells)
    with_graph += sum(kept.grad_fn is not None for kept in (learner.trace_pre, learner.trace_post))

print(f"result {with_graph} {(synapse.weight - start).norm().item():.6g}")
