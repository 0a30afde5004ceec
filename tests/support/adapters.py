"""LoRA adapters saved by PEFT, and PEFT's logits."""

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def save_adapter(folder, base, seed=0, strength=0.05, dtype=torch.float32, **config):
    """Saves a random adapter for the model in `base`. It changes a tiny model's text from the start."""
    settings = {"r": 4, "lora_alpha": 8, "target_modules": PROJECTIONS, "task_type": "CAUSAL_LM"} | config
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), LoraConfig(**settings))
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        if "lora_" in name:
            deviation = strength if "lora_B" in name else 0.15
            weight.data = (deviation * torch.randn(weight.shape, generator=generator)).to(dtype)
    model.save_pretrained(folder, save_embedding_layers=False)
    return folder


def peft_logits(base, adapter, tokens, dtype=torch.float32):
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base, dtype=dtype), adapter)
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].float()
