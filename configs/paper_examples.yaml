# The example data sets of the two papers.
#   xts plot configs/paper_examples.yaml --name pulse_or_sine
anchors:
  noise: &noise
    - {function: gaussian_noise, params: {sigma: 1.0}}
  burst: &burst
    function: seasonal
    params: {period: 10, amplitude: 2.0}
    random_location: true

# Baer (arXiv:2603.06781), Listing 1.
pulse_or_sine:
  n_timesteps: 100
  n_samples: 200
  normalization: zscore
  random_state: 42
  classes:
    - id: 0
      signals: *noise
      features:
        - {function: gaussian_pulse, params: {amplitude: 3.0}, random_location: true, length_pct: 0.3}
    - id: 1
      signals: *noise
      features:
        - {<<: *burst, params: {period: 10, amplitude: 3.0}, length_pct: 0.3}

# Baer, Grau, Zhang and Van Gorp (arXiv:2506.11790), Figure 2.
short_or_long_sine:
  n_timesteps: 150
  normalization: zscore
  classes:
    - id: 0
      signals: *noise
      features:
        - {<<: *burst, length_pct: 0.2}
    - id: 1
      signals: *noise
      features:
        - {<<: *burst, length_pct: 0.4}
