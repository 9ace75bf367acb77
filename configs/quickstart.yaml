# Does a method find what the model uses, or only what is loud?
#   xts run configs/quickstart.yaml --out runs/quickstart
datasets:
  pulse_or_sine:
    n_timesteps: 100
    classes:
      - id: 0
        signals:
          - {function: gaussian_noise, params: {sigma: 1.0}}
        features:
          - function: gaussian_pulse
            params: {amplitude: 3.0}
            random_location: true
            length_pct: 0.3
      - id: 1
        signals:
          - {function: gaussian_noise, params: {sigma: 1.0}}
        features:
          - function: seasonal
            params: {period: 10, amplitude: 3.0}
            random_location: true
            length_pct: 0.3

  # A pair: the same series, each with a pulse and a sine. One tells the class, and the other is a decoy.
  pulse_not_sine: pulse_not_sine
  sine_not_pulse: sine_not_pulse

splits: {train: 1000, val: 200, test: 200}
models: [fcn]
seeds: [0]
training: {max_epochs: 10, learning_rate: 0.003}

methods: [saliency, integrated_gradients, occlusion]
references: true # maps that know nothing of what was learned
metrics: [selectivity, auc_pr_norm] # the first one makes the leaderboard
