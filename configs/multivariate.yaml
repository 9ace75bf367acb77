# Three sensors with a common rhythm. Class 0 is healthy, so it has no feature and an empty mask.
#   xts plot configs/multivariate.yaml
anchors:
  sensors: &sensors
    - {function: red_noise, params: {phi: 0.7, std: 0.5}, shared_randomness: false}
    - function: seasonal
      params: {period: 50, amplitude: 0.5, phase: {range: [0, 6.283]}}
      shared_randomness: true

sensors:
  n_timesteps: 200
  n_dimensions: 3
  normalization: background
  classes:
    - {id: 0, weight: 2, signals: *sensors}
    - id: 1 # a dip in two sensors, at different times
      signals: *sensors
      features:
        - function: trough
          params: {amplitude: {normal: [4, 0.5]}, width: 15}
          dimensions: [0, 1]
          random_location: true
          length: 15
          shared_location: false
    - id: 2 # a vibration in any one sensor
      signals: *sensors
      features:
        - function: seasonal
          params: {period: {choice: [4, 6]}, amplitude: 1.5}
          n_channels: 1
          random_location: true
          length_pct: {range: [0.1, 0.25]}
