"""Describes LoRA adapters, packs them for the device, and reads and writes PEFT's folders."""
