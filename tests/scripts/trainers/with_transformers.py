import glob
import os

import progress
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainerCallback, TrainingArguments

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
    # A save that was cut short lacks this file, which is written last.
    whole = [
        os.path.dirname(each) for each in glob.glob(f"{arguments.output_dir}/checkpoint-*/trainer_state.json")
    ]
    trainer.train(
        resume_from_checkpoint=max(whole, key=lambda each: int(each.rpartition("-")[2]), default=None)
    )


if __name__ == "__main__":
    train()
