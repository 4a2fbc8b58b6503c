"""Running a job under Nsight Compute.

ncu fixes its choice of launches when it starts, and the job's callback is made later. So ncu only launches the job,
and a second ncu attaches when the window opens. Where that can't work, one ncu does both.
"""
