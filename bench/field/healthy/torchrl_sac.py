# /// script
# dependencies = ["torchrl==0.15.0"]
#
# [tool.field]
# batch = 1
# ///
"""Trains a soft actor-critic on TorchRL's pendulum from a replay buffer, with three optimizers and soft targets."""

import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.envs import CatTensors, PendulumEnv, TransformedEnv, UnsqueezeTransform
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import SACLoss, SoftUpdate

torch.manual_seed(0)
env = TransformedEnv(PendulumEnv(), UnsqueezeTransform(dim=-1, in_keys=["th", "thdot"], in_keys_inv=["th", "thdot"]))
env.append_transform(CatTensors(["th", "thdot"], out_key="observation", del_keys=False))
env.set_seed(0)

network = torch.nn.Sequential(MLP(2, 2, num_cells=[32, 32]), NormalParamExtractor())
actor = ProbabilisticActor(
    TensorDictModule(network, ["observation"], ["loc", "scale"]),
    in_keys=["loc", "scale"],
    spec=env.action_spec,
    distribution_class=TanhNormal,
    distribution_kwargs={"low": -2.0, "high": 2.0},
    default_interaction_type="random",
)
critic = ValueOperator(MLP(3, 1, num_cells=[32, 32]), in_keys=["observation", "action"])
objective = SACLoss(actor, critic, num_qvalue_nets=2)
objective.make_value_estimator(gamma=0.99)
targets = SoftUpdate(objective, tau=0.005)
optimizers = [
    torch.optim.Adam(objective.actor_network_params.values(True, True), lr=1e-3),
    torch.optim.Adam(objective.qvalue_network_params.values(True, True), lr=1e-3),
    torch.optim.Adam([objective.log_alpha], lr=1e-3),
]
replay = TensorDictReplayBuffer(storage=LazyTensorStorage(1000), batch_size=32)

for _ in range(3):
    with torch.no_grad():
        replay.extend(env.rollout(40, actor))
    for _ in range(4):
        losses = objective(replay.sample())
        (losses["loss_actor"] + losses["loss_qvalue"] + losses["loss_alpha"]).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        targets.step()
print(f"result {losses['loss_actor']:.6g} {losses['loss_qvalue']:.6g} {losses['alpha']:.6g}")
