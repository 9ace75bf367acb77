# TimeX's benchmarks, predictor and protocol (Queen et al., 2023): signed maps of the true label.
# docs/reports/published.md compares the results with the paper's.
datasets: [freq_shapes, low_var, seq_comb_uv, seq_comb_mv]

splits: {train: 5000, val: 100, test: 1000}
seeds: [0]
training: {batch_size: 64, loss: poly1, monitor: macro_f1, patience: null}

models:
  for_freq_shapes:
    model: transformer
    datasets: freq_shapes
    training: {max_epochs: 100, weight_decay: 0.1}
  for_low_var:
    model: transformer
    n_hidden: 32
    dropout: 0.25
    normalize: true
    datasets: low_var
    training: {max_epochs: 120, weight_decay: 0.01}
  for_seq_comb_uv:
    model: transformer
    n_layers: 2
    n_hidden: 64
    dropout: 0.25
    datasets: seq_comb_uv
    training: {max_epochs: 200, weight_decay: 0.01}
  for_seq_comb_mv:
    model: transformer
    n_layers: 2
    n_hidden: 128
    dropout: 0.25
    datasets: seq_comb_mv
    training: {max_epochs: 1000, learning_rate: 5e-4, weight_decay: 0.001}

target: "true"
sign: abs
methods:
  - {method: integrated_gradients, sign: signed, n_steps: 50}
  - method: dynamask # as TimeX runs it
    perturbation: blur
    area: 0.01
    n_steps: 50
    size_weight: 0.001
    size_growth: 1e5
references: true
metrics: [auprc, aup, aur]
