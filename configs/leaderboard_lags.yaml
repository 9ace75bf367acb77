# The methods on a forecast that follows one of two covariates, 8 steps later.
published: published/leaderboard_lags.tar.xz

datasets: [lag_first_not_second, lag_second_not_first]
outputs: [0, 5]

splits: {train: 2000, val: 200, test: 200}
seeds: [0, 1, 2]
n_samples: 32
n_donors: 2

models: [mlp]
training: {max_epochs: 15, learning_rate: 0.003, resample: true}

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
