"""The gfx1250 main loop: wave-specialized TDM transfers into a pipeline in LDS, and WMMA."""
