"""What each instruction does. A module here turns a family of opcodes into steps over a set of waves."""
