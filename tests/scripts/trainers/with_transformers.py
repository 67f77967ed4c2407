import os

import progress
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

NAME = os.environ.get("MODEL", "distilbert/distilgpt2")


class Progress(TrainerCallback):
    def on_step_end(self, args, state, control, model, **_):
        progress.stepped(state.global_step, model.transformer.ln_f.weight[0].detach())


def train():
    tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModelForCausalLM.from_pretrained(NAME)
    model.requires_grad_(False).transformer.ln_f.requires_grad_(True)
    rows = [tokenizer(f"Rower {number} pulls the oar.")["input_ids"] for number in range(64)]
    arguments = TrainingArguments(
        progress.directory(),
        max_steps=progress.STEPS,
        per_device_train_batch_size=1,
        learning_rate=0.01,
        save_steps=min(progress.STEPS // 2, 10),
        save_total_limit=2,
        use_cpu=True,
        ddp_backend="gloo",
        disable_tqdm=True,
    )
    data = [{"input_ids": row, "labels": row} for row in rows]
    trainer = Trainer(model, arguments, train_dataset=data, callbacks=[Progress()])
    os.makedirs(arguments.output_dir, exist_ok=True)
    trainer.train(resume_from_checkpoint=get_last_checkpoint(arguments.output_dir))


if __name__ == "__main__":
    train()
