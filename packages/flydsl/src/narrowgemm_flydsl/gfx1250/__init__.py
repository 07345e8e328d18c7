"""The gfx1250 main loop: wave-specialized TDM transfers into a ring in LDS, and WMMA."""
