# The dashboard, two panels to a row. `lines` has a query for each legend.
- title: Requests
  unit: reqps
  lines:
    "{{model}}": sum by (model) (rate(modelyard_model_requests_total{$RELEASE,model=~"$model"}[$__rate_interval]))
- title: Failed and refused requests
  unit: reqps
  lines:
    "{{model}} {{outcome}}": sum by (model, outcome) (rate(modelyard_model_requests_total{$RELEASE,model=~"$model",outcome=~"failed|refused"}[$__rate_interval]))
- title: Time to the whole reply
  unit: s
  lines:
    "{{model}} median": histogram_quantile(0.5, sum by (model, le) (rate(modelyard_model_request_seconds_bucket{$RELEASE,model=~"$model"}[$__rate_interval])))
    "{{model}} 95th percentile": histogram_quantile(0.95, sum by (model, le) (rate(modelyard_model_request_seconds_bucket{$RELEASE,model=~"$model"}[$__rate_interval])))
- title: Time to a stream's first token, 95th percentile
  unit: s
  lines:
    "{{model}}": histogram_quantile(0.95, sum by (model, le) (rate(modelyard_model_first_token_seconds_bucket{$RELEASE,model=~"$model"}[$__rate_interval])))
- title: Tokens a second
  unit: short
  lines:
    "{{model}} {{kind}}": sum by (model, kind) (rate(modelyard_model_tokens_total{$RELEASE,model=~"$model"}[$__rate_interval]))
- title: Devices in use, by developer
  unit: short
  lines:
    "{{developer}}": sum by (developer) (rate(modelyard_device_seconds_total{$RELEASE}[10m]))
- title: Inference services and slots
  unit: short
  lines:
    "services {{state}}": max by (state) (modelyard_services{$RELEASE})
    "slots {{state}}": max by (state) (modelyard_slots{$RELEASE})
- title: Events that wait
  unit: short
  lines:
    "{{consumer}}": max by (consumer) (modelyard_backlog{$RELEASE})
- title: Time of a stage, 95th percentile
  unit: s
  lines:
    "{{stage}}": histogram_quantile(0.95, sum by (stage, le) (rate(modelyard_stage_seconds_bucket{$RELEASE,outcome="done"}[1h])))
- title: Setbacks in the last hour
  unit: short
  lines:
    "{{stage}} {{code}}": sum by (stage, code) (increase(modelyard_setbacks_total{$RELEASE}[1h]))
