"""Speed comparison of Lowsight with stock ultralytics."""
