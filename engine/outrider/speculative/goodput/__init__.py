"""The controller, which decides how much to speculate. It holds no tensors.

It maximises goodput: the tokens that a step is expected to emit, over the step's predicted time. budget.py has the rule
and a worked example. Its inputs are acceptance rates (acceptance.py) and forward-pass times (cost_model.py).
"""
