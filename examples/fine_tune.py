"""Fine-tunes a small vision-language model on the file that `clawfleet export --format sft` wrote.

It does not import clawfleet, so it can run in an environment of its own:

    pip install trl torchvision pillow num2words
    python examples/fine_tune.py train.parquet --max-steps 1
"""

import argparse

import torch
from datasets import load_dataset
from transformers import AutoProcessor
from trl import SFTConfig, SFTTrainer

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("data", help="the Parquet file")
parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
parser.add_argument("--output", default="outputs/fine-tuned")
parser.add_argument("--batch-size", type=int, default=2)
parser.add_argument("--max-steps", type=int, default=-1, help="the default is one pass over the data")
args = parser.parse_args()

processor = AutoProcessor.from_pretrained(args.model)
if hasattr(processor.image_processor, "do_image_splitting"):
    processor.image_processor.do_image_splitting = False  # SmolVLM would enlarge each ego image into 17 tiles

config = SFTConfig(
    output_dir=args.output,
    max_length=None,  # TRL's default of 1,024 tokens would cut a prompt short, and drop its completion
    per_device_train_batch_size=args.batch_size,
    num_train_epochs=1,
    max_steps=args.max_steps,
    bf16=torch.cuda.is_available(),
    logging_steps=1,
    save_strategy="no",
    report_to="none",
)
dataset = load_dataset("parquet", data_files=args.data, split="train")
trainer = SFTTrainer(model=args.model, args=config, train_dataset=dataset, processing_class=processor)
trainer.train()
trainer.save_model()
