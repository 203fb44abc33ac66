"""LoRA adapters: reading PEFT's files, and holding them by fingerprint. Each device packs and multiplies its own."""


class AdapterError(Exception):
    """An adapter cannot be served. The message is for whoever asked for it."""
