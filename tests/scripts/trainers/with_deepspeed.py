import deepspeed
import progress
import torch

CONFIG = {
    "train_micro_batch_size_per_gpu": 4,
    "optimizer": {"type": "Adam", "params": {"lr": 0.01, "torch_adam": True}},
    "zero_optimization": {"stage": 2},
}


def train():
    torch.manual_seed(0)
    model = torch.nn.Linear(1, 1)
    engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=CONFIG)
    engine.load_checkpoint(progress.directory())
    x = torch.full((4, 1), engine.global_rank + 1.0)
    while engine.global_steps < progress.STEPS:
        engine.backward((engine(x) - 3 * x).square().mean())
        engine.step()
        progress.stepped(engine.global_steps, model.weight.detach())
        if engine.global_steps % 3 == 0:
            engine.save_checkpoint(progress.directory())


if __name__ == "__main__":
    train()
