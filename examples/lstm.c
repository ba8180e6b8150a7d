/* A fused LSTM over a whole sequence, with backpropagation through time. Arrays are row-major float32.
 * Gates are in the order i, f, g, o, and the initial state is zero. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

static float sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }

static float dot(const float *a, const float *b, long length) {
    float sum = 0.0f;
    for (long k = 0; k < length; k++) sum += a[k] * b[k];
    return sum;
}

static void add_scaled(float *into, float scale, const float *values, long length) {
    for (long k = 0; k < length; k++) into[k] += scale * values[k];
}

/* Writes h and c, each [T, B, H], and the activated gates, [T, B, 4H], which the backward pass reads. */
void lstm_forward(const float *x, const float *w_ih, const float *w_hh, const float *bias,
                  float *h, float *c, float *gates, long T, long B, long I, long H) {
    for (long row = 0; row < T * B; row++) {
        long previous = row - B; /* the same sequence, one step earlier */
        float *gate = gates + row * 4 * H;
        for (long j = 0; j < 4 * H; j++) {
            float score = bias[j] + dot(w_ih + j * I, x + row * I, I);
            if (previous >= 0) score += dot(w_hh + j * H, h + previous * H, H);
            gate[j] = j / H == 2 ? tanhf(score) : sigmoid(score);
        }
        for (long j = 0; j < H; j++) {
            float kept = previous >= 0 ? gate[H + j] * c[previous * H + j] : 0.0f;
            c[row * H + j] = kept + gate[j] * gate[2 * H + j];
            h[row * H + j] = gate[3 * H + j] * tanhf(c[row * H + j]);
        }
    }
}

/* Returns 0, or -1 if there is no memory for the carried gradients. */
int lstm_backward(const float *d_out, const float *x, const float *w_ih, const float *w_hh,
                  const float *h, const float *c, const float *gates,
                  float *d_x, float *d_w_ih, float *d_w_hh, float *d_bias, long T, long B, long I, long H) {
    float *d_h = calloc(2 * B * H + 4 * H, sizeof(float));
    if (!d_h) return -1;
    float *d_c = d_h + B * H, *d_score = d_c + B * H;
    memset(d_x, 0, T * B * I * sizeof(float));
    memset(d_w_ih, 0, 4 * H * I * sizeof(float));
    memset(d_w_hh, 0, 4 * H * H * sizeof(float));
    memset(d_bias, 0, 4 * H * sizeof(float));
    for (long row = T * B - 1; row >= 0; row--) {
        long previous = row - B, state = row % B * H;
        const float *gate = gates + row * 4 * H;
        for (long j = 0; j < H; j++) {
            float i = gate[j], f = gate[H + j], g = gate[2 * H + j], o = gate[3 * H + j];
            float squashed = tanhf(c[row * H + j]), earlier = previous >= 0 ? c[previous * H + j] : 0.0f;
            float by_h = d_out[row * H + j] + d_h[state + j];
            float by_c = d_c[state + j] + by_h * o * (1.0f - squashed * squashed);
            d_score[j] = by_c * g * i * (1.0f - i);
            d_score[H + j] = by_c * earlier * f * (1.0f - f);
            d_score[2 * H + j] = by_c * i * (1.0f - g * g);
            d_score[3 * H + j] = by_h * squashed * o * (1.0f - o);
            d_c[state + j] = by_c * f;
            d_h[state + j] = 0.0f;
        }
        for (long j = 0; j < 4 * H; j++) {
            d_bias[j] += d_score[j];
            add_scaled(d_x + row * I, d_score[j], w_ih + j * I, I);
            add_scaled(d_w_ih + j * I, d_score[j], x + row * I, I);
            add_scaled(d_h + state, d_score[j], w_hh + j * H, H);
            if (previous >= 0) add_scaled(d_w_hh + j * H, d_score[j], h + previous * H, H);
        }
    }
    free(d_h);
    return 0;
}
