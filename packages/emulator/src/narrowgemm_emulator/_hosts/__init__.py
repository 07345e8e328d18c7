"""Hooks that send a compiler's launches to the emulator."""
