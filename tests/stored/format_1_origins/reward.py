def compute_score(solution_str, **_):
    return sum(solution_str.encode()) % 10 / 10
