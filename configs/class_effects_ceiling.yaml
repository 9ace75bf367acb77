# Does a class score lower because it has no room to fall? docs/reports/class_effects.md answers.
datasets:
  [amplitude_level, amplitude_pulse, amplitude_sine, amplitude_trend,
   length_level, length_pulse, length_sine, length_trend]

splits: {train: 1000, val: 300, test: 300}
models: [fcn]
seeds: [0, 1, 2]
n_samples: 64
training: {max_epochs: 12, learning_rate: 0.003}

methods: [saliency, integrated_gradients, occlusion]
ceiling: true

metrics:
  zero: {metric: faithfulness, perturbation: zero}
  donor: faithfulness
