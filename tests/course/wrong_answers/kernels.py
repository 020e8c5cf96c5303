MERGE = "def merge(top_a, total_a, top_b, total_b):\n    top = torch.maximum(top_a, top_b)\n    return "


def matvec(row):
    head = "%%cpp matvec\nvoid matvec(const float* w, const float* x, float* y, int n, int k) {\n"
    return f"{head}for (int i = 0; i < n; i++) {{ {row} }} }}"


VECTORS = "vec s = {}; for (int p = 0; %s; p += LANES) s += load(w + i * k + p) * load(x + p); y[i] = sum(s);"

WRONG = {
    "matvec": [
        (matvec("for (int p = 0; p < k; p++) y[i] += w[i * k + p] * x[p];"), "Start each sum at zero"),
        (
            matvec("y[i] = 0; for (int p = 0; p < k; p++) y[i] += w[i * n + p] * x[p];"),
            "starts at `w + i * k`",
        ),
        (matvec(VECTORS % "p + LANES <= k"), "columns that are left"),
        (matvec(VECTORS % "p <= k"), "reached for element"),
    ],
    "merge-softmax": [
        (MERGE + "top, total_a + total_b", "Scale each total"),
        (MERGE + "top, total_a * (top_a - top).exp() + total_b", "Scale each total"),
        (
            MERGE + "top, total_a * (top - top_a).exp() + total_b * (top - top_b).exp()",
            "its top - the new top",
        ),
        (MERGE + "top, (total_a * top_a.exp() + total_b * top_b.exp()) / top.exp()", "overflows"),
    ],
}
