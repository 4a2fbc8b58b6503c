"""The scoreboard: what stepsight predicts that each fix wins on ordinary models, beside what it really wins."""
