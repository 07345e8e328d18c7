"""Hopper primitives, in inline PTX where Gluon has no way to say them."""
