"""FlyDSL GEMMs on preshuffled weights for AMD gfx950 and gfx1250. Call them through `narrowgemm`."""
