# The methods in the frequency domain, on two tones of which only one gives the class.
published: published/leaderboard_tones.tar.xz

datasets: [low_not_high, high_not_low]
domain: frequency

splits: {train: 1000, val: 200, test: 200}
seeds: [0, 1, 2]
n_samples: 32
n_donors: 2

models: [fcn]
training: {max_epochs: 10, learning_rate: 0.003}

methods:
  - saliency
  - input_x_gradient
  - smoothgrad
  - integrated_gradients
  - deep_lift
  - guided_backprop
  - deconvolution
  - occlusion
  - feature_permutation
  - shapley_value_sampling
  - kernel_shap
  - lime
  - {method: dynamask, n_steps: 125, learning_rate: 0.4}
  - {method: extremal_mask, n_steps: 125, learning_rate: 0.04}
  - halving
  - integrated_gradients_typical
  - occlusion_typical
  - shapley_typical
references: true

metrics: [selectivity, average_precision, faithfulness, runtime]
