"""`from_pretrained` for transformers and diffusers. Importing a module here registers it. See docs/pretrained.md."""
