self-hosted-runner:
  labels: [sm90, gfx950, gfx1250]
